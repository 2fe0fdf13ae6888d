// What the code around a callback uses. It follows the user's source, so every name has a prefix
// that their macros are unlikely to have.
typedef unsigned long long jk_u64;

template <int jk_k, class... jk_ts> struct jk_nth;
template <int jk_k, class jk_t, class... jk_ts>
struct jk_nth<jk_k, jk_t, jk_ts...> : jk_nth<jk_k - 1, jk_ts...> {};
template <class jk_t, class... jk_ts> struct jk_nth<0, jk_t, jk_ts...> { using jk_type = jk_t; };
template <class jk_t, class... jk_ts> struct jk_nth<0, const jk_t&, jk_ts...> { using jk_type = jk_t; };

// The type of a function's parameter, by value.
template <int jk_k, class jk_f> struct jk_parameter;
template <int jk_k, class jk_r, class... jk_ts>
struct jk_parameter<jk_k, jk_r(jk_ts...)> : jk_nth<jk_k, jk_ts...> {};
template <int jk_k, class jk_r, class... jk_ts>
struct jk_parameter<jk_k, jk_r(jk_ts...) noexcept> : jk_nth<jk_k, jk_ts...> {};

// A value that is assembled from its bytes, without running a constructor.
template <class jk_t> union jk_box {
  jk_t jk_value;
  __device__ __forceinline__ jk_box() {}
  __device__ __forceinline__ ~jk_box() {}
  template <int jk_at, class jk_part> __device__ __forceinline__ void jk_put(jk_part jk_bits) {
    constexpr int jk_left = sizeof(jk_t) - jk_at;
    memcpy((char*)this + jk_at, &jk_bits, jk_left < sizeof jk_bits ? jk_left : sizeof jk_bits);
  }
};

template <class jk_to, class jk_from>
static __device__ __forceinline__ jk_to jk_same_bits(jk_from jk_bits) {
  jk_box<jk_to> jk_made;
  jk_made.template jk_put<0>(jk_bits);
  return jk_made.jk_value;
}

// A word of the argument block. It is constant during a transform, so a read-only load lets the
// assembler fetch it once for all the elements of a thread.
static __device__ __forceinline__ jk_u64 jk_word(void* jk_block, int jk_k) {
  return __ldg((const jk_u64*)jk_block + jk_k);
}

// An address that the compiler knows to be in global memory.
static __device__ __forceinline__ char* jk_global(jk_u64 jk_address) {
  return (char*)__cvta_global_to_generic(jk_address);
}
