// ParkedState turns all that an interpreter holds into a file, and back; schema/parked.capnp has
// the format. Kernels, recordings and the graphs that attention keeps are left out, since each is
// made again when it is missed. It is used by the executor's thread, once it has been constructed.
#pragma once

#include "schema/parked.capnp.h"
#include "server/worker/interpreter.h"
#include "shared/net/flat_message.h"

namespace teletensor::server {

class ParkedState {
 public:
  // The interpreter must be at rest. The message is a `ParkedSession` with the parts that are not
  // the interpreter's. It throws why the session can't be parked, and has changed nothing.
  static void write(Interpreter& from, capnp::MessageBuilder& message, Descriptor file,
                    std::uint64_t most_bytes);

  explicit ParkedState(Descriptor file);

  wire::ParkedSession::Reader session() { return message_.get(); }

  // These fill a new interpreter, in this order. The second may be repeated, and returns what it is
  // waiting for, unless it has got the memory.
  void restore_tables(Interpreter& into);
  std::optional<std::string> allocate(Interpreter& into);
  void restore_values(Interpreter& into);

 private:
  using Parked = wire::ParkedSession;
  using Causes = std::map<std::uint64_t, Cause>;  // By number.

  static void write_failures(const Failures& from, Causes causes, Parked::Failures::Builder out);
  static void write_decoder(const Decoder& from, Parked::Decoder::Builder out);
  static void write_programs(const Programs& from, Parked::Builder out);
  static Causes restore_failures(Parked::Failures::Reader in, Failures& into);
  static void restore_decoder(Parked::Decoder::Reader in, Decoder& into);
  void restore_programs(Interpreter& into);
  void reopen(Parked::File::Reader in, std::uint64_t position, Storage& storage, Interpreter& into);
  std::string read_message();

  EntryReader file_;
  std::uint64_t values_position_ = 0;
  net::FlatMessage<Parked> message_;
};

}  // namespace teletensor::server
