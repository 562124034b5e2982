// From a voxel's number in a placement to its offsets. The two innermost axes stay in registers.
struct Walk {
  const Axis* axes;
  int n_axes;
  Divisor extent0, extent1;
  u32 source0, source1, source_last, source_start;
  i64 target0, target1, target_last;

  __device__ Walk(const Placement& part, const Axis* all_axes)
      : axes(all_axes + part.first_axis),
        n_axes(part.n_axes - part.n_more_missing),
        extent0(axes[0].extent),
        extent1(n_axes > 1 ? axes[1].extent : 1),
        source0(axes[0].source_stride),
        source1(axes[n_axes > 1].source_stride),
        source_last(axes[n_axes - 1].source_stride),
        source_start(part.source),
        target0(axes[0].target_stride),
        target1(axes[n_axes > 1].target_stride),
        target_last(axes[n_axes - 1].target_stride) {}

  __device__ void locate(u32 number, u32& source, i64& target) const {
    const u32 index0 = extent0.take(number);
    locate_in_row(number, index0, source, target);
  }

  // A row is a line along the innermost axis. They are numbered through all the others.
  __device__ void locate_in_row(u32 number, u32 index0, u32& source, i64& target) const {
    const u32 index1 = extent1.take(number);
    source = source_start + index0 * source0 + index1 * source1;
    target = index0 * target0 + index1 * target1;
#pragma unroll 1
    for (int axis = 2; axis < n_axes - 1; ++axis) {
      u32 extent = axes[axis].extent, index = number % extent;
      number /= extent;
      source += index * (u32)axes[axis].source_stride;
      target += index * axes[axis].target_stride;
    }
    source += number * source_last;
    target += number * target_last;
  }
};
