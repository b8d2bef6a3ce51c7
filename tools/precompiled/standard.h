// The headers in this folder are precompiled, to save parsing other libraries again for each file.
// They hold none of the project's own headers, and no source relies on them: the linter leaves them
// out. This one has the parts of the standard library that most files reach.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <complex>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <sstream>
#include <string>
#include <thread>
#include <unordered_map>
#include <variant>
#include <vector>
