#pragma once
#include <cstdlib>
inline int knob(const char* name, int fallback) {
  const char* text = getenv(name);
  return text ? atoi(text) : fallback;
}
