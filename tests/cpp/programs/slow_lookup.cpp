// A library that a Python test preloads. Each lookup of a name then takes as long as it does when
// the first of a machine's DNS servers is down.

#include <dlfcn.h>
#include <netdb.h>
#include <unistd.h>

#include <cstdio>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int getaddrinfo(const char* name, const char* service,
                                                          const addrinfo* hints, addrinfo** found) {
  if (hints == nullptr || (hints->ai_flags & AI_NUMERICHOST) == 0) {
    sleep(5);
    std::fputs("looked up\n", stderr);
  }
  auto* const real = reinterpret_cast<decltype(getaddrinfo)*>(dlsym(RTLD_NEXT, "getaddrinfo"));
  return real(name, service, hints, found);
}
