#include "shared/backends/libtorch/op_libraries.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include <set>

#include "shared/backends/libtorch/allowlist.h"

namespace teletensor::libtorch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDefaultPackage = "torchvision";

struct Library {
  std::string name;  // As the operator knows it.
  bool is_listed = false;
  std::string version;  // Of a package.
  std::vector<fs::path> files;
  std::set<std::string, std::less<>> ops;
  std::string failure;
};

std::vector<Library>& libraries() {
  static auto* const all = new std::vector<Library>;
  return *all;
}

// The folder that has the package `torch`. conda keeps PyTorch's libraries in its own `lib`, with
// the folder of packages below that.
fs::path package_folder() {
  Dl_info found{};
  dladdr(reinterpret_cast<void*>(&c10::Dispatcher::realSingleton), &found);
  std::error_code ignored;
  const fs::path libraries = fs::canonical(fs::path(found.dli_fname).parent_path(), ignored);
  for (const fs::path& child : fs::directory_iterator(libraries, ignored)) {
    if (fs::exists(child / "site-packages/torch", ignored)) return child / "site-packages";
  }
  return libraries.parent_path().parent_path();
}

// A package keeps its ops in _C.so, or under a name that starts so. Its other libraries may do
// anything, as torchvision's reads and writes files.
void find_package(Library& library) {
  std::string name = library.name;
  std::ranges::replace(name, '-', '_');
  const fs::path packages = package_folder();
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(packages / name, ignored)) {
    if (file.filename().native().starts_with("_C") && file.extension() == ".so")
      library.files.push_back(file);
  }
  std::ranges::sort(library.files);
  for (const fs::path& folder : fs::directory_iterator(packages, ignored)) {
    const std::string stem = folder.stem();
    if (folder.extension() == ".dist-info" && stem.starts_with(name + "-"))
      library.version = stem.substr(name.size() + 1);
  }
  if (!library.files.empty()) return;
  library.failure = concat("there is no ", printable((packages / name).native()),
                           "/_C*.so; install that package beside torch, or give the path of its "
                           "library of ops");
}

std::set<std::string> foreign_ops() {
  std::set<std::string> names;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& op : dispatcher.getAllOpNames()) {
    if (is_foreign_op(op.name) && dispatcher.findSchema(op)) names.insert(op.name);
  }
  return names;
}

std::string explain_loader(std::string_view why) {
  const auto has = [&](std::string_view part) { return why.find(part) != std::string_view::npos; };
  const char* const remedy =
      has("symbol: Py") || has("symbol: _Py") || has("libtorch_python")
          ? "a worker has no Python, so build its ops as a library that needs none"
      : has("symbol") ? "build it for the server's version of PyTorch"
                      : "check the path, and put the folders of the libraries that it needs in "
                        "LD_LIBRARY_PATH";
  return concat(printable(why), "; ", remedy);
}

void load(Library& library) {
  load_libtorch();  // Its own ops, such as CUDA's, must not be taken for the library's.
  const std::set<std::string> before = foreign_ops();
  for (const fs::path& file : library.files) {
    if (dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL) != nullptr) continue;
    library.failure = explain_loader(dlerror());
    return;
  }
  std::ranges::set_difference(foreign_ops(), before, std::inserter(library.ops, library.ops.end()));
  if (library.ops.empty())
    library.failure = "it defines no op of its own; a library does that with TORCH_LIBRARY";
}

std::string_view namespace_of(std::string_view op) { return op.substr(0, op.find("::")); }

}  // namespace

std::vector<fs::path> find_op_libraries(const OpLibraries& wanted) {
  std::vector<fs::path> files;
  const auto add = [&](const std::string& name, bool is_listed) {
    Library library{name, is_listed};
    if (name.starts_with('/')) {
      library.files = {name};
    } else {
      find_package(library);
    }
    const auto is_same = [&](const Library& other) { return other.files == library.files; };
    if (library.files.empty() ? !is_listed : std::ranges::any_of(libraries(), is_same)) return;
    files.insert(files.end(), library.files.begin(), library.files.end());
    libraries().push_back(std::move(library));
  };
  for (const std::string& name : wanted.listed) add(name, /*is_listed=*/true);
  if (wanted.has_defaults) add(kDefaultPackage, /*is_listed=*/false);
  return files;
}

void load_op_libraries() {
  for (Library& library : libraries()) {
    if (library.failure.empty()) load(library);
    if (library.failure.empty() || !library.is_listed) continue;
    throw Error(ErrorKind::kValue, "op_libraries: can't load ", printable(library.name), ": ",
                library.failure);
  }
}

void check_op_libraries(const ReportFinding& report) {
  for (const Library& library : libraries()) {
    const std::string subject = "op library " + printable(library.name);
    if (!library.failure.empty()) {
      report(Finding::kWarning, subject, library.failure);
      continue;
    }
    report(Finding::kOk, subject,
           concat(library.version.empty() ? "it" : "version " + printable(library.version), " has ",
                  library.ops.size(), " ops"));
  }
}

void load_libtorch() { dlopen("libtorch.so", RTLD_LAZY | RTLD_LOCAL); }

bool is_library_op(std::string_view name) {
  return std::ranges::any_of(libraries(),
                             [&](const Library& library) { return library.ops.contains(name); });
}

Error missing_library_op(std::string_view name, std::string_view other_schema) {
  const std::string_view space = namespace_of(name);
  const auto library = std::ranges::find_if(libraries(), [&](const Library& each) {
    return each.name == space || std::ranges::count(each.ops, space, namespace_of) > 0;
  });
  if (library == libraries().end() || !library->failure.empty()) {
    return Error(ErrorKind::kUnsupported, "the server has not loaded the op library ",
                 printable(space),
                 "; its operator must install that there and list it in the "
                 "setting op_libraries, and `teletensor doctor` there shows those that load. "
                 "Otherwise run this op on the CPU");
  }
  return Error(
      ErrorKind::kUnsupported, "the server has ",
      library->version.empty() ? "another version" : "version " + library->version,
      " of the op library ", space,
      other_schema.empty() ? ", which lacks this op" : concat(", where this op is ", other_schema),
      "; install that version here, or have its operator put yours in the setting "
      "op_libraries");
}

}  // namespace teletensor::libtorch
