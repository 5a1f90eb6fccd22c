// For the assertions that follow each source: its kernels take the structs that Python describes.
#pragma once

#define FIELD_OFFSET(field, ...) ((unsigned long long)__INTADDR__(&((__VA_ARGS__*)0)->field))

template <class Real, class Described>
struct Matches {
  static constexpr bool value = false;
};

template <class Same>
struct Matches<Same, Same> {
  static constexpr bool value = true;
};

// Python describes every pointer as void*.
template <class Pointee>
struct Matches<Pointee*, void*> {
  static constexpr bool value = true;
};

template <>
struct Matches<void*, void*> {
  static constexpr bool value = true;
};
