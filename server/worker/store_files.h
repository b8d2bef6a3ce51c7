// StoreFiles carries out the instructions and waits of "The store" in the schema. The keeper finds
// and names the files, and this moves their bytes to and from the devices. It is used by the
// executor's thread.
#pragma once

#include "server/store/keeper_client.h"
#include "server/worker/op_runner.h"
#include "server/worker/store_file.h"

namespace teletensor::server {

class StoreFiles {
 public:
  StoreFiles(const Machinery& parts, OpRunner& runner, KeeperClient keeper)
      : parts_(parts), runner_(runner), keeper_(std::move(keeper)) {}

  // The instructions. The first two fill a new storage.
  void open(Storage& file, std::string_view name);
  void create(Storage& file, const instruction::Create& decoded);
  void write(Storage& file, const instruction::Write& decoded);
  void save(const instruction::Save& decoded);
  void load(const instruction::Load& decoded);
  void finish(StorageId id);
  // Comes before its storage is freed.
  void close(Storage& file);

  // The `store` wait, from a flat `StoreRequest` to a flat `StoreReply`.
  std::string answer(std::string_view request);

  // These throw, where the instructions would start an incident.
  void open_entry(Storage& file, const std::string& name);
  void open_draft(Storage& file, const std::string& name, store::Extent extent, bool resumes);

 private:
  template <class Action>
  void change_draft(Storage& file, const Action& action);
  void require_room() const;
  void describe(wire::StoreRequest::Describe::Reader asked, wire::StoreReply::Builder reply);

  Machinery parts_;
  OpRunner& runner_;
  KeeperClient keeper_;
  std::size_t open_count_ = 0;
};

}  // namespace teletensor::server
