// TMA's im2col mode, for a matrix whose rows are spread over three axes with strides of their own.
#pragma once
#include "device/hopper.cuh"

// A TensorMap whose box is a run of consecutive rows. It starts at any coordinates, and wraps at the end of each axis.
// The window is a single pixel, so the instructions' offsets within it are zero.
struct Im2colMap {
  const TensorMap& map;

  DEV void load(u32 target, Barrier& done, int4 at) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %7};" ::"r"(target),
        "l"(&map), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(u16(0))
        : "memory");
  }

  DEV void stream(u32 target, Barrier& done, int4 at) const { load(target, done, at); }

  DEV void multicast(u32 target, Barrier& done, int4 at, u32 blocks) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %7}, %8;" ::"r"(target),
        "l"(&map), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(u16(0)), "h"(u16(blocks))
        : "memory");
  }

  DEV void prefetch_to_l2(int4 at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.im2col [%0, {%1, %2, %3, %4}], {%5, %5};" ::"l"(&map),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(u16(0))
                 : "memory");
  }
};
