// These convert a group's types to and from the schema's. Reading checks, and throws an Error.
#pragma once

#include "schema/teletensor.capnp.h"
#include "shared/collective/member.h"

namespace teletensor::wire {

void write(RosterEntry::Builder out, const collective::Entry& entry);
collective::Entry read(RosterEntry::Reader in);

void write(Roster::Builder out, const collective::Roster& roster);
collective::Roster read(Roster::Reader in);

// The config must be valid.
void write(CollectiveConfig::Builder out, const collective::CollectiveConfig& config);
collective::CollectiveConfig read(CollectiveConfig::Reader in);

void write(Failure::Builder out, const Error& error);
// The message keeps its lines, but can't drive a terminal.
Error read(Failure::Reader in);

void write(Outcome::Builder out, const collective::Completion& completion);

std::chrono::milliseconds read_timeout(std::uint64_t milliseconds);

}  // namespace teletensor::wire
