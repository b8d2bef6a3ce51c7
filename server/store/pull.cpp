#include "server/store/pull.h"

#include <algorithm>
#include <regex>

#include "server/compiler/helper.h"
#include "server/compiler/helper_files.h"
#include "server/worker/host_memory.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The helper has shorter limits of its own, and tries again.
constexpr std::chrono::seconds kSilenceTime = 3min;
constexpr std::uint64_t kMaxHelperBytes = std::uint64_t{2} << 30;
constexpr std::size_t kMaxTextBytes = 1024;
constexpr const char* kCommit = "[0-9a-f]{40}";

bool matches(const std::string& text, const char* pattern) {
  return text.size() <= kMaxTextBytes && std::regex_match(text, std::regex(pattern));
}

void check(const Pull::Model& model) {
  const auto stays_put = [](const std::string& text) {
    return text.find("..") == std::string::npos;
  };
  if (!matches(model.repository, R"(\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)") ||
      !stays_put(model.repository)) {
    throw Error(ErrorKind::kValue,
                "that is not a repository of a hub; write it like distilbert/distilgpt2");
  }
  if (!matches(model.revision, R"(\w[\w./+-]{0,199})") || !stays_put(model.revision))
    throw Error(ErrorKind::kValue, "its revision is not the name of a branch, a tag or a commit");
  if (!matches(model.token, "[!-~]*"))
    throw Error(ErrorKind::kValue, "its token has spaces or other odd characters; copy it again");
}

// What looking up a name and checking a certificate take.
SandboxNeeds network_needs() {
  SandboxNeeds needs{
      .readable = {"/etc/hosts", "/etc/host.conf", "/etc/gai.conf", "/etc/nsswitch.conf",
                   "/etc/resolv.conf", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust"},
      .opens_sockets = true};
  for (const char* const variable : {"SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"}) {
    if (const char* const path = std::getenv(variable)) needs.readable.emplace_back(path);
  }
  return needs;
}

std::uint64_t number_in(const std::string& text) { return parse_number(text).value_or(UINT64_MAX); }

}  // namespace

Pull::Pull(const StoreFolder& folder, const PullOptions& options, const Model& model)
    : folder_(folder), options_(options), repository_(model.repository) {
  check(model);
  if (const std::string name = repository_ + "@" + model.revision;
      matches(model.revision, kCommit) && folder_.has(name)) {
    progress_.name = name;
    return;
  }
  if (options_.settings.hub.empty()) {
    throw Error(ErrorKind::kUnsupported,
                "the server's operator has set `hub` to off; send the model once with "
                "`teletensor store put`, or ask for a hub");
  }
  start_helper().post({options_.settings.hub, model.repository, model.revision, model.token});
}

// Only Python knows which folders it needs. It is asked before any client or hub has had a say.
MessageStream& Pull::start_helper() {
  const std::string python = find_python(options_.settings.compiler);
  const auto command = [&](const char* verb) {
    return std::vector<std::string>{python, "-B", "-c", std::string(pulling_script()), verb};
  };
  const auto leave_folder = [] { std::filesystem::current_path("/"); };
  Message folders;
  try {
    folders = ProcessGroup(command("folders"), leave_folder)
                  .stream()
                  .exchange(kSilenceTime)
                  .value_or(Message());
  } catch (const MessageStream::Closed&) {  // NOLINT(bugprone-empty-catch): it is said below
  }
  if (folders.size() < 2) {
    throw Error(ErrorKind::kUnsupported,
                "the server needs a Python with huggingface_hub for that: ",
                folders.empty() ? python + " gives no answer" : folders[0]);
  }
  return helper_
      .emplace(command("pull"),
               [&] {
                 leave_folder();
                 volunteer_for_oom_killer();
                 Sandbox(options_.settings.isolation, network_needs(),
                         {options_.secrets, {}, {folders.begin(), folders.end()}})
                     .close();
               })
      .stream();
}

void Pull::go_on(std::chrono::milliseconds time) {
  try {
    for (const auto end = Clock::now() + time; helper_ && Clock::now() < end;) {
      if (const std::optional<Message> message = helper_->stream().exchange(time)) {
        take(*message, helper_->stream());
        last_heard_ = Clock::now();
      }
      if (!progress_.name.empty()) helper_.reset();
    }
    if (helper_) watch(*helper_);
    return;
  } catch (const MessageStream::Closed&) {
    failure_.emplace(ErrorKind::kRuntime, "the server's helper for ", options_.settings.hub,
                     " has crashed; try again");
  } catch (const std::exception&) {
    failure_ = current_error();
  }
  helper_.reset();
  writer_.reset();
  try {
    folder_.sweep();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error says more
  }
}

void Pull::watch(const ProcessGroup& helper) {
  if (Clock::now() - last_heard_ > kSilenceTime) {
    throw Error(ErrorKind::kRuntime, "the hub at ", options_.settings.hub, " has sent nothing for ",
                format_duration(kSilenceTime), "; try again later");
  }
  if (Clock::now() - last_measured_ < 1s) return;
  last_measured_ = Clock::now();
  if (helper.use().memory_bytes > kMaxHelperBytes) {
    throw Error(ErrorKind::kRuntime, "reading what ", options_.settings.hub, " sent took over ",
                format_bytes(kMaxHelperBytes), " of memory; is that a hub?");
  }
}

// pulling.py lists the messages.
void Pull::take(const Message& message, MessageStream& helper) {
  const std::string verb = message.size() > 1 ? message[0] : "";
  if (verb == "commit" && name_.empty() && matches(message[1], kCommit)) {
    name_ = repository_ + "@" + message[1];
    folder_.has(name_) ? void(progress_.name = name_) : helper.post({"go on"});
  } else if (verb == "sizes" && !name_.empty() && !writer_) {
    const store::Extent extent{number_in(message[1]), number_in(message.at(2))};
    extent.check();
    StoreFolder::Draft draft = folder_.create(name_, extent.file_bytes(), /*resumes=*/false);
    draft_ = draft.file;
    writer_.emplace(std::move(draft.descriptor), extent);
    progress_.total_bytes = extent.body_bytes;
  } else if (verb == "body" && writer_) {
    writer_->append(message[1]);
    progress_.done_bytes = writer_->position();
  } else if (verb == "end" && writer_) {
    writer_->finish();
    folder_.finish(name_, draft_);
    writer_.reset();
    progress_.name = name_;
  } else if (verb != "busy") {
    throw Error(ErrorKind::kRuntime, message.size() == 1
                                         ? printable(message[0].substr(0, kMaxTextBytes))
                                         : "the server's helper is out of step; try again");
  }
}

Pull::Progress Pull::progress() const {
  if (failure_) throw Error(*failure_);
  return progress_;
}

}  // namespace teletensor::server
