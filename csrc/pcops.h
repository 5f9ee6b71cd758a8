// The C API of torch_pcops. It needs neither PyTorch nor Python; link against libpcops.so.
#ifndef PCOPS_H
#define PCOPS_H

#include "pcops/batch_norm.h"
#include "pcops/box_overlap.h"
#include "pcops/box_points.h"
#include "pcops/clouds.h"
#include "pcops/core.h"
#include "pcops/crosscheck.h"
#include "pcops/extrude.h"
#include "pcops/former_names.h"
#include "pcops/gather.h"
#include "pcops/grouped_conv.h"
#include "pcops/hard_voxels.h"
#include "pcops/kernels.h"
#include "pcops/neighbors.h"
#include "pcops/photometric.h"
#include "pcops/proj_nn.h"
#include "pcops/reduce_rows.h"
#include "pcops/rows.h"
#include "pcops/sampling.h"
#include "pcops/sparse_conv.h"
#include "pcops/voxel_points.h"
#include "pcops/voxel_sort.h"
#include "pcops/voxel_volume.h"
#include "pcops/voxels.h"
#include "pcops/xcorrvol.h"

#endif
