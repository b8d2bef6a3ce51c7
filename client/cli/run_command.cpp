#include "client/cli/run_command.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "shared/base/error.h"

namespace teletensor::client {

void hand_run_to_python(int argc, char** argv) {
  if (argc < 2 || std::string_view(argv[1]) != "run") return;
  std::vector<const char*> words = {"python3", "-P", "-m", "teletensor._run"};
  words.insert(words.end(), argv + 2, argv + argc + 1);
  execvp(words[0], const_cast<char* const*>(words.data()));
  throw Error(ErrorKind::kUnsupported, "can't start python3: ", std::strerror(errno),
              "; put the Python that has teletensor on the PATH");
}

}  // namespace teletensor::client
