// Stands in for <assert.h>, which turns `assert` off or on by NDEBUG each time it is included.
#if defined(NDEBUG) && !defined(__JK_ASSERT_IS_OFF)
#define __JK_ASSERT_IS_OFF
#pragma push_macro("assert")
#undef assert
#define assert(...) static_cast<void>(0)
#elif !defined(NDEBUG) && defined(__JK_ASSERT_IS_OFF)
#undef __JK_ASSERT_IS_OFF
#pragma pop_macro("assert")
#endif
