#include "client/connection/program_table.h"

#include <set>

namespace teletensor::client {

StorageId ProgramTable::allocate(Capture& capture, DeviceId device, std::uint64_t size_bytes) {
  const StorageId id = encoder_.new_id();
  capture.put_allocation(id, device, size_bytes);
  ties_[id] = {.maker = &capture};
  return id;
}

void ProgramTable::run(Capture& capture, const EncodedSignature& signature,
                       const Operands& operands, std::span<StorageId> outputs) {
  for (StorageId& id : outputs) id = encoder_.new_id();
  unfinished_.try_emplace(capture.program_.get(), &capture);
  for (const StorageId id : capture.put_call(signature, operands, outputs))
    ties_[id].programs.push_back(capture.program_.get());
  for (const StorageId id : outputs) ties_[id] = {.maker = &capture};
}

bool ProgramTable::absorb_release(StorageId id) {
  const auto found = ties_.find(id);
  if (found == ties_.end()) return false;
  Tie& tie = found->second;
  if (tie.is_kept) return tie.is_released = true;
  for (Program* const program : tie.programs) {
    const std::string first_op = std::move(program->bound.extract(id).mapped());
    if (const auto open = unfinished_.find(program); open != unfinished_.end())
      open->second->slots_.erase(id);
    if (program->fault) continue;
    program->fault.emplace(ErrorKind::kRuntime, "this graph can't run, since a tensor that its ",
                           first_op,
                           " uses has been freed; keep each tensor that was made before the "
                           "capture, and give it new values with copy_, or else capture again");
  }
  Capture* const maker = tie.maker;
  ties_.erase(found);
  if (maker == nullptr) return false;
  maker->made_.erase(id);
  maker->slots_.erase(id);
  encoder_.take_back(id);
  return true;
}

// An output is made anew by each replay, so the one that the capture has made is only a storage.
void ProgramTable::allocate_survivors(Capture& capture, const std::function<void()>& flush) {
  const std::set<StorageId> outputs(capture.outputs_.begin(), capture.outputs_.end());
  for (const auto& [id, made] : capture.made_) {
    encoder_.put(instruction::Allocate{{id}, made.device, made.size_bytes});
    flush();
    Tie& tie = ties_.at(id);
    tie.maker = nullptr;
    if (!outputs.contains(capture.slots_.at(id))) {
      tie.is_kept = true;
      tie.programs.push_back(capture.program_.get());
      capture.program_->bound.try_emplace(id);
    }
    if (tie.programs.empty()) ties_.erase(id);
  }
}

std::unique_ptr<Program> ProgramTable::define(Capture& capture,
                                              const std::function<void()>& flush) {
  allocate_survivors(capture, flush);
  const std::string bytes = capture.encode();
  std::unique_ptr<Program> program = std::move(capture.program_);
  unfinished_.erase(program.get());
  if (capture.is_too_large_) {
    program->fault.emplace(ErrorKind::kValue, "a graph may have at most ", kMaxSignatures,
                           " different ops, counting each shape; capture it in parts");
  } else if (is_taken_.all() || size_bytes_ + bytes.size() > kMaxProgramTableBytes) {
    program->fault.emplace(ErrorKind::kValue, "a session may have at most ", kMaxPrograms,
                           " graphs, which take ", format_bytes(kMaxProgramTableBytes),
                           " to describe; delete some, or capture fewer ops");
  }
  if (program->fault) return program;
  while (is_taken_[program->number]) ++program->number;
  is_taken_.set(program->number);
  size_bytes_ += program->size_bytes = bytes.size();
  for (std::string_view rest = bytes; !rest.empty();) {
    const std::string_view piece = rest.substr(0, kMaxCallBytes);
    rest.remove_prefix(piece.size());
    encoder_.put(instruction::Program{program->number, rest.empty(), piece});
    flush();
  }
  return program;
}

void ProgramTable::drop(Program& program) {
  if (program.size_bytes > 0) {
    encoder_.put(instruction::Drop{program.number});
    is_taken_.reset(program.number);
    size_bytes_ -= program.size_bytes;
  }
  for (const auto& [id, first_op] : program.bound) {
    Tie& tie = ties_.at(id);
    std::erase(tie.programs, &program);
    if (!tie.programs.empty() || tie.maker != nullptr) continue;
    if (tie.is_released) encoder_.free(id);
    ties_.erase(id);
  }
}

}  // namespace teletensor::client
