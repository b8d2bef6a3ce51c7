#include "client/cli/store_commands.h"

#include <fcntl.h>
#include <sys/file.h>

#include <csignal>
#include <iomanip>
#include <iostream>

#include "client/cli/progress_bar.h"
#include "client/connection/connection.h"
#include "shared/files/safetensors_index.h"

namespace teletensor::client {
namespace {

namespace fs = std::filesystem;
using store::kBlockBytes;

constexpr std::size_t kBlocksInFlight = 24;

volatile std::sig_atomic_t is_interrupted = 0;

void heed_signals() {
  if (is_interrupted != 0)
    throw Error(ErrorKind::kCancelled, "interrupted; run the same command again to go on");
}

// A signal must close the session, or the server would keep it.
Connection connect(const net::Link& link) {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { is_interrupted = 1; });
  const auto notify = [](Event event, std::string_view message) {
    if (event == Event::kSilent || event == Event::kRecovered || event == Event::kNotice)
      std::cerr << concat("teletensor: ", message, "\n");
  };
  const auto blocker = [](const std::function<bool()>& wait_briefly) {
    do {
      heed_signals();
    } while (!wait_briefly());
  };
  return {link, {.native_backend = true, .notify = notify, .blocker = blocker}};
}

// Runs the action, and has its errors with the disk name the file.
template <class Action>
auto on_file(std::string_view verb, const fs::path& path, const Action& action) try {
  return action();
} catch (const Error& error) {
  throw Error(error.kind(), "can't ", verb, " ", store::in_quotes(path.native()), ": ",
              error.what());
}

// A safetensors file, as the body of an entry. One that `get` wrote is checked as it is read.
class Upload {
 public:
  explicit Upload(const fs::path& path) : path_(path) {
    detail::InputFile checked(path, "safetensors");
    const detail::SafetensorsIndex index(checked, /*as_bytes=*/true);
    file_ = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    on_file("read", path_, [&] {
      if (store::Front::starts(file_)) {
        front_ = store::Front::read(file_);
        rest_start_ = front_.extent.front_bytes();
        return;
      }
      rest_start_ = checked.position();
      std::string header(rest_start_ - 8, '\0');
      store::read_at(file_, 8, header);
      start_ = store::header_in_body(header);
      front_.extent = {start_.size(), start_.size() + checked.remaining_bytes()};
    });
  }

  const store::Extent& extent() const { return front_.extent; }

  std::string_view block(std::uint64_t number) {
    const std::uint64_t position = number * kBlockBytes;
    block_.resize(extent().block_bytes(number));
    const std::size_t own =
        position < start_.size() ? start_.copy(block_.data(), block_.size(), position) : 0;
    on_file("read", path_, [&] {
      store::read_at(file_, rest_start_ + position + own - start_.size(),
                     std::span(block_).subspan(own));
      if (!front_.checksums.empty() &&
          extent().checksum(number, block_) != front_.checksums[number])
        throw Error(ErrorKind::kFormat, "it is damaged: a block doesn't match its checksum");
    });
    return block_;
  }

 private:
  fs::path path_;
  Descriptor file_;
  store::Front front_;
  std::string start_;             // What comes before the file's own bytes.
  std::uint64_t rest_start_ = 0;  // Where in the file those begin.
  std::string block_;
};

// How many blocks, from the first on, an earlier `get` has left in that file.
std::uint64_t count_blocks_held(const Descriptor& file, const store::Front& front) {
  std::uint64_t count = 0;
  try {
    for (std::string block; count < front.checksums.size() && is_interrupted == 0; ++count) {
      block.resize(front.extent.block_bytes(count));
      store::read_at(file, front.extent.front_bytes() + (count * kBlockBytes), block);
      if (front.extent.checksum(count, block) != front.checksums[count]) break;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the file ends there
  }
  return count;
}

void download_blocks(Stream& stream, const StoreEntry& entry, const store::Front& front,
                     const Descriptor& file, const fs::path& path) {
  const store::Extent& extent = front.extent;
  std::deque<std::pair<std::uint64_t, std::shared_ptr<std::string>>> coming;
  ProgressBar bar;
  const std::uint64_t first = count_blocks_held(file, front);
  for (std::uint64_t block = first, asked = first; block < extent.blocks(); ++block) {
    bar.show(block * kBlockBytes, extent.body_bytes);
    heed_signals();
    for (; asked < std::min(block + kBlocksInFlight, extent.blocks()); ++asked) {
      const auto bytes = std::make_shared<std::string>(extent.block_bytes(asked), '\0');
      coming.emplace_back(stream.download_ahead(entry.id(), asked * kBlockBytes, *bytes, bytes),
                          bytes);
    }
    const auto [batch, bytes] = coming.front();
    coming.pop_front();
    stream.await_answer(batch);
    if (extent.checksum(block, *bytes) != front.checksums.at(block))
      throw Error(ErrorKind::kFormat, "a block has come damaged; run the same command again");
    on_file("write", path, [&, &block_bytes = *bytes] {
      store::write_at(file, extent.front_bytes() + (block * kBlockBytes), block_bytes);
    });
  }
}

void check_call(bool has_succeeded) {
  if (!has_succeeded) throw Error(ErrorKind::kFile, describe_errno(errno));
}

}  // namespace

void print_store(const net::Link& link) {
  const StoreListing listing = list_store(connect(link).stream());
  const auto row = [](const auto& size, const auto& age, const auto& name) {
    std::cout << std::left << std::setw(12) << size << std::setw(16) << age << name << '\n';
  };
  if (!listing.items.empty()) row("SIZE", "SAVED", "NAME");
  for (const StoreListing::Item& item : listing.items) {
    const std::chrono::seconds age(std::max<std::int64_t>(time(nullptr) - item.saved_at, 0));
    row(format_bytes(item.size_bytes),
        item.is_unfinished ? "unfinished" : format_duration(age) + " ago", printable(item.name));
  }
  std::cout << "your store on " << link.endpoint << " holds " << format_bytes(listing.used_bytes)
            << (listing.quota_bytes > 0 ? " of " + format_bytes(listing.quota_bytes)
                                        : ", and is off")
            << '\n';
}

void put_in_store(const net::Link& link, const fs::path& path, std::string name) {
  if (name.empty()) name = path.stem();
  store::encode_name(name);
  Upload upload(path);
  const store::Extent& extent = upload.extent();
  Connection connection = connect(link);
  Stream& stream = connection.stream();
  StoreDraft draft(stream, name, extent);
  const std::vector<std::uint64_t> held = draft.front().checksums;
  std::uint64_t block = 0;
  for (; block < std::min<std::uint64_t>(held.size(), extent.blocks()) &&
         extent.checksum(block, upload.block(block)) == held[block];
       ++block)
    heed_signals();
  draft.seek(block * kBlockBytes);
  for (ProgressBar bar; block < extent.blocks(); ++block) {
    bar.show(block * kBlockBytes, extent.body_bytes);
    heed_signals();
    stream.has_answered(stream.last_acknowledged());  // It throws if the server's disk has failed.
    draft.append(upload.block(block));
  }
  draft.finish();
  stream.confirm();
  std::cout << "saved " << format_bytes(extent.file_bytes()) << " as " << printable(name) << '\n';
}

void get_from_store(const net::Link& link, const std::string& name, fs::path path,
                    bool overwrites) {
  std::error_code ignored;
  if (path.empty() || fs::is_directory(path, ignored)) {
    std::string own = name.ends_with(".safetensors") ? name : name + ".safetensors";
    std::ranges::replace(own, '/', '-');
    path /= own;
  }
  if (const fs::file_status old = fs::status(path, ignored);
      fs::exists(old) && !(overwrites && fs::is_regular_file(old))) {
    throw Error(ErrorKind::kFile, store::in_quotes(path.native()), " exists; name another file",
                fs::is_regular_file(old) ? ", or pass --force" : "");
  }
  Connection connection = connect(link);
  const StoreEntry entry(connection.stream(), DeviceId(), name);
  const store::Front front = entry.front();
  const fs::path part = path.native() + ".part";
  const Descriptor file(open(part.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  on_file("write", part, [&] {
    check_call(bool(file));
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      throw Error(ErrorKind::kFile, "another command is writing it");
  });
  download_blocks(connection.stream(), entry, front, file, part);
  on_file("write", path, [&] {
    store::write_at(file, 0, front.encode());
    check_call(ftruncate(file.get(), off_t(front.extent.file_bytes())) == 0 &&
               fsync(file.get()) == 0 && rename(part.c_str(), path.c_str()) == 0);
  });
  std::cout << "wrote " << format_bytes(front.extent.file_bytes()) << " to "
            << printable(path.native()) << '\n';
}

void remove_entries(const net::Link& link, const std::vector<std::string>& names) {
  Connection connection = connect(link);
  for (const std::string& name : names) {
    remove_from_store(connection.stream(), name);
    std::cout << "removed " << printable(name) << '\n' << std::flush;
  }
}

void pull_model(const net::Link& link, const HubModel& model) {
  std::string name;
  {
    ProgressBar bar;
    name = pull_to_store(connect(link).stream(), model, std::bind_front(&ProgressBar::show, &bar));
  }
  std::cout << printable(name) << '\n';
}

}  // namespace teletensor::client
