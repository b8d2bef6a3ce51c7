#include "server/store/keeper.h"

#include <sys/prctl.h>

#include <csignal>

#include "schema/local.capnp.h"
#include "server/ipc/channel.h"
#include "server/worker/worker.h"
#include "shared/collective/wire.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using Kind = StoreFolder::Item::Kind;

constexpr std::size_t kPageEntries = 256;
constexpr auto kProgressTime = 200ms;
constexpr auto kPullStep = 20ms;

class Keeper {
 public:
  Keeper(const StoreFolder& folder, const PullOptions& pulling)
      : folder_(folder), pulling_(pulling) {}

  // It throws kj::Exception when the worker has gone.
  [[noreturn]] void serve() {
    for (;;) {
      const bool is_pulling = pull_ && pull_->is_under_way();
      if (is_pulling) pull_->go_on(kPullStep);
      if (auto packet = await_packet(kWorkerChannelDescriptor, is_pulling ? 0ms : 1h))
        answer(packet->get<wire::KeeperRequest>());
    }
  }

 private:
  void answer(wire::KeeperRequest::Reader request) {
    capnp::MallocMessageBuilder message;
    auto reply = message.initRoot<wire::KeeperReply>();
    Descriptor file;
    try {
      file = obey(request, reply);
    } catch (const std::exception&) {
      wire::write(reply.initFailure(), current_error());
    }
    send_words(kWorkerChannelDescriptor, capnp::messageToFlatArray(message), file.get());
  }

  Descriptor obey(wire::KeeperRequest::Reader request, wire::KeeperReply::Builder reply) {
    if (request.isOpen()) return folder_.open(request.getOpen());
    if (request.isCreate()) {
      const auto wanted = request.getCreate();
      StoreFolder::Draft draft =
          folder_.create(wanted.getName(), wanted.getSizeBytes(), wanted.getResumes());
      reply.setDraft(draft.file);
      return std::move(draft.descriptor);
    }
    if (request.isFinish())
      folder_.finish(request.getFinish().getName(), request.getFinish().getDraft());
    if (request.isSweep()) folder_.sweep();
    if (request.isClient()) obey(request.getClient(), reply.initClient());
    return {};
  }

  void obey(wire::StoreRequest::Reader request, wire::StoreReply::Builder reply) {
    if (request.isList()) {
      list(request.getList(), reply.initListing());
    } else if (request.isRemove()) {
      folder_.remove(request.getRemove());
    } else if (request.isPull()) {
      const auto model = request.getPull();
      pull_.reset();
      pull_.emplace(folder_, pulling_,
                    Pull::Model{model.getRepository(), model.getRevision(), model.getToken()});
    } else if (request.isProgress() && pull_) {
      pull_->go_on(kProgressTime);
      const Pull::Progress progress = pull_->progress();
      auto out = reply.initProgress();
      out.setDoneBytes(progress.done_bytes);
      out.setTotalBytes(progress.total_bytes);
      out.setName(progress.name);
    } else {
      throw Error(ErrorKind::kRuntime, "no pull is under way; start it again");
    }
  }

  // An entry and an upload of one name go on the same page.
  void list(const std::string& after, wire::StoreReply::Listing::Builder out) const {
    std::vector<StoreFolder::Item> page;
    std::uint64_t used_bytes = 0;
    for (const StoreFolder::Item& item : folder_.list()) {
      used_bytes += item.size_bytes;
      if (item.kind != Kind::kDraft && item.name > after &&
          (page.size() < kPageEntries || item.name == page.back().name))
        page.push_back(item);
    }
    out.setUsedBytes(used_bytes);
    out.setQuotaBytes(folder_.quota_bytes());
    auto entries = out.initEntries(page.size());
    for (unsigned i = 0; i < entries.size(); ++i) {
      entries[i].setName(page[i].name);
      entries[i].setSizeBytes(page[i].size_bytes);
      entries[i].setSavedAt(page[i].saved_at);
      entries[i].setIsUnfinished(page[i].kind == Kind::kUpload);
    }
  }

  const StoreFolder& folder_;
  const PullOptions& pulling_;
  std::optional<Pull> pull_;
};

}  // namespace

void run_keeper(const StoreFolder& folder, const PullOptions& pulling) {
  std::signal(SIGXFSZ, SIG_IGN);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "teletensor");
  try {
    folder.sweep();         // Of a server that was killed.
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first request meets the same cause
  }
  try {
    Keeper(folder, pulling).serve();
  } catch (const kj::Exception&) {
    folder.sweep();
  }
}

}  // namespace teletensor::server
