// What the stub and a translated kernel share. A kernel is a C function that runs one thread until it has to wait.
#pragma once

// PTX's types.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

// Why a thread has stopped: it has not started, it waits for its warp or its block, it has ended, or it has failed.
enum { READY, AT_WARP, AT_BLOCK, DONE, FAULT };

// The kinds of access to global memory.
enum { LOAD, UNCACHED_LOAD, STORE, ATOMIC, PREFETCH, KINDS };

typedef struct {
  u32 x, y, z;
} Dim;

typedef struct {
  Dim tid, ntid, ctaid, nctaid;
  int laneid, state;
  void* resume;  // The label at which it goes on.
  void* frame;   // Its registers and local memory.
  u64* posted;   // A slot for each lane of its warp, through which they exchange values.
  u64 shared;    // The address of its block's shared memory.
  // A kernel that was translated for the model of traffic calls this. `site` numbers the instruction.
  void (*access)(u32 site, u64 address, u32 bytes, int kind);
} Thread;

typedef struct {
  int (*step)(Thread*, void** arguments);
  int frame_bytes, most_threads, parameters, sizes[512];
} Kernel;
