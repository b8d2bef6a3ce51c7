// These convert a Stream's batches, receipts and outcomes to and from the schema's messages.
#pragma once

#include "client/connection/stream.h"
#include "schema/teletensor.capnp.h"
#include "shared/net/compression.h"

namespace teletensor::client {

// A large payload is not copied, so the batch must outlast the message. The compressor may be
// null.
void write_batch(wire::Batch::Builder out, const Batch& batch, net::Compressor* compressor);
// Roughly what that puts in the message itself.
capnp::MessageSize size_of(const Batch& batch);

Receipt read_receipt(wire::Receipt::Reader in);
Outcome read_outcome(wire::Outcome::Reader in);

}  // namespace teletensor::client
