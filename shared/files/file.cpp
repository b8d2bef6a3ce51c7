#include "shared/files/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "shared/net/crypto.h"

namespace teletensor::detail {
namespace {

// macOS refuses a larger read or write.
constexpr std::size_t kMaxCallBytes = std::size_t{1} << 30;

}  // namespace

InputFile::InputFile(std::filesystem::path path, std::string_view format)
    : path_(std::move(path)),
      format_(format),
      file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!file_ || fstat(file_.get(), &status) != 0) throw unreadable(describe_errno(errno));
  if (!S_ISREG(status.st_mode))
    throw unreadable(S_ISDIR(status.st_mode) ? "it is a folder; name the file in it"
                                             : "it is not a regular file");
  remaining_bytes_ = size_bytes_ = status.st_size;
}

Error InputFile::unreadable(const std::string& why) const {
  return Error(ErrorKind::kFile, "can't read '", printable(path_.native()), "': ", why);
}

Error InputFile::truncated(std::uint64_t needed_bytes, std::string_view what) const {
  return malformed("it is truncated: ", what, " takes ", needed_bytes, " bytes, but ",
                   remaining_bytes_, " remain; copy or download it again");
}

void InputFile::read(std::span<char> into, std::string_view what) {
  if (into.size() > remaining_bytes_) throw truncated(into.size(), what);
  while (!into.empty()) {
    const ssize_t count = ::read(file_.get(), into.data(), std::min(into.size(), kMaxCallBytes));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0)
      throw unreadable(count < 0 ? describe_errno(errno) : "it shrank while it was being read");
    into = into.subspan(count);
    remaining_bytes_ -= count;
  }
}

std::string InputFile::read(std::uint64_t count, std::string_view what) {
  if (count > remaining_bytes_) throw truncated(count, what);
  std::string bytes(count, '\0');
  read(bytes, what);
  return bytes;
}

void InputFile::skip(std::uint64_t count, std::string_view what) {
  if (count > remaining_bytes_) throw truncated(count, what);
  if (lseek(file_.get(), off_t(count), SEEK_CUR) < 0) throw unreadable(describe_errno(errno));
  remaining_bytes_ -= count;
}

Replacement::Replacement(const std::filesystem::path& path, bool is_secret) {
  // Through a symbolic link, as a plain write would go.
  std::error_code ignored;
  path_ = std::filesystem::weakly_canonical(path, ignored);
  if (path_.empty()) path_ = path;
  struct stat old{};
  const bool exists = stat(path_.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    throw Error(ErrorKind::kFile, "can't write '", printable(path_.native()),
                "': it is not a regular file; name another");
  }
  temporary_ = path_.parent_path() / (".teletensor-" + to_hex(net::random_bytes(8)) + ".part");
  file_ = Descriptor(
      open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, is_secret ? 0600 : 0666));
  if (!file_) throw failure(errno);
  if (exists && !is_secret) fchmod(file_.get(), old.st_mode & 0777);
}

Replacement::~Replacement() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

Error Replacement::failure(int number) const {
  return Error(ErrorKind::kFile, "can't write '", printable(path_.native()),
               "': ", describe_errno(number), "; any earlier file there is unchanged");
}

void Replacement::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(file_.get(), bytes.data(), std::min(bytes.size(), kMaxCallBytes));
    if (count < 0 && errno != EINTR) throw failure(errno);
    if (count > 0) bytes.remove_prefix(count);
  }
}

void Replacement::commit() {
  if (fsync(file_.get()) != 0 || rename(temporary_.c_str(), path_.c_str()) != 0)
    throw failure(errno);
  temporary_.clear();
  // So that the new name, too, survives a loss of power.
  const Descriptor folder(
      open(path_.has_parent_path() ? path_.parent_path().c_str() : ".", O_RDONLY | O_CLOEXEC));
  if (folder) fsync(folder.get());
}

}  // namespace teletensor::detail
