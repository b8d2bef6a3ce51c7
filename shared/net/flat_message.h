// A Cap'n Proto message as plain bytes, for where one travels inside another or in a file.
#pragma once

#include <capnp/message.h>
#include <capnp/serialize.h>

#include <algorithm>
#include <string>
#include <string_view>

namespace teletensor::net {

inline std::string flatten(capnp::MessageBuilder& message) {
  const kj::Array<capnp::word> words = capnp::messageToFlatArray(message);
  return {words.asChars().begin(), words.asChars().size()};
}

template <class Reader>
std::string flatten_copy(Reader root) {
  capnp::MallocMessageBuilder message;
  message.setRoot(root);
  return flatten(message);
}

// The message that `fill` builds.
template <class Message, class Fill>
std::string flatten(const Fill& fill) {
  capnp::MallocMessageBuilder message;
  fill(message.initRoot<Message>());
  return flatten(message);
}

// It reads a copy, since the bytes need not be aligned. A malformed message throws kj::Exception.
template <class Message>
class FlatMessage {
 public:
  explicit FlatMessage(std::string_view bytes, capnp::ReaderOptions options = {})
      : words_(kj::heapArray<capnp::word>(bytes.size() / sizeof(capnp::word))) {
    std::ranges::copy(bytes.substr(0, words_.asBytes().size()), words_.asChars().begin());
    reader_ = kj::heap<capnp::FlatArrayMessageReader>(words_, options);
  }

  typename Message::Reader get() { return reader_->getRoot<Message>(); }

 private:
  kj::Array<capnp::word> words_;
  kj::Own<capnp::FlatArrayMessageReader> reader_;
};

}  // namespace teletensor::net
