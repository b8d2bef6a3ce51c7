// A backend from outside the library: the host's, with a list of the ops that it has prepared.
#pragma once

#include <set>
#include <string>

[[gnu::visibility("default")]] std::set<std::string>& counted_ops();
