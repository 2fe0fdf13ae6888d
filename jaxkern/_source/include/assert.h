// Stands in for <assert.h>, which turns `assert` off or on by NDEBUG each time it is included.
#if defined(NDEBUG)
#define __JK_ASSERT_IS_OFF
#undef assert
#define assert(...) static_cast<void>(0)
#elif defined(__JK_ASSERT_IS_OFF)
#undef assert
#define assert(...)                     \
  ((__VA_ARGS__) ? static_cast<void>(0) \
                 : __assertfail(#__VA_ARGS__, __FILE__, __LINE__, __PRETTY_FUNCTION__, 1))
#endif
