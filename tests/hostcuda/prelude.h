// What every translated module starts with.
#include <fenv.h>
#include <math.h>
#include <stdio.h>

#include "thread.h"

typedef u8 pred;
typedef unsigned __int128 u128;
typedef __int128 s128;

// A register.
typedef union {
  pred pred;
  u8 u8; u16 u16; u32 u32; u64 u64;
  s8 s8; s16 s16; s32 s32; s64 s64;
  f16 f16; f32 f32; f64 f64;
} R;

static int fault(const char* what) {
  fprintf(stderr, "hostcuda: %s\n", what);
  return FAULT;
}

// It leaps, so a kernel that spins to hold up its stream ends at once.
static u64 cycles(void) {
  static u64 now;
  return now += 1 << 20;
}

static u16 to_bf16(f32 x) {
  u32 bits = (R){.f32 = x}.u32;
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The lanes of `mask` that have posted `value`.
static u32 match(const u64* posted, u64 value, u32 mask) {
  for (int lane = 0; lane < 32; lane++) mask &= ~((u32)(posted[lane] != value) << lane);
  return mask;
}

// Each nibble of `picks` chooses a byte, or with its top bit that byte's sign.
static u32 prmt(u64 bytes, u32 picks) {
  u32 out = 0;
  for (int at = 0; at < 4; at++, picks >>= 4) {
    s8 byte = bytes >> 8 * (picks & 7);
    out |= (u32)(u8)(picks & 8 ? byte >> 7 : byte) << 8 * at;
  }
  return out;
}
