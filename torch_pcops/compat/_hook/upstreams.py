"""One record for each library that the import hook stands in for. Only the standard library may be
imported here: see finder.py.
"""

import collections.abc
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Upstream(NamedTuple):
    """The names that an upstream's users import. Ours are relative to `torch_pcops.compat`."""

    # Top-level modules and packages, which we have under the same names.
    packages: tuple[str, ...] = ()
    # Compiled modules, which a repository may also expect inside a package of its own.
    extensions: tuple[str, ...] = ()
    # Those of them whose names are so ordinary that such a package must be seen to import them.
    common_words: tuple[str, ...] = ()
    # Compiled modules that only their full name identifies, and our module for each.
    members: Mapping[str, str] = {}
    # Packages that hold nothing but such a member, and so are made up if they are missing.
    namespaces: tuple[str, ...] = ()
    # Our packages, and the original's files whose contents they hold, separated by spaces.
    folded: Mapping[str, str] = {}
    # What must happen before the original's own module of this name is imported.
    repairs: Mapping[str, Callable[[], object]] = {}
    # Our package for each version that can be chosen for its one package, the default first.
    versions: Mapping[str, str] = {}
    # Names within that package that only older versions have, and what to do about them.
    older: tuple[str, str] = ("", "")


def _restore_sequence() -> None:
    """Up to 1.2, torchsparse imports `collections.Sequence`, which Python 3.10 removed."""
    vars(collections).setdefault("Sequence", collections.abc.Sequence)


UPSTREAMS = {
    "ChamferDistancePytorch": Upstream(
        extensions=("chamfer_3D",), members={f"chamfer_{dims}D": "chamfer_3D" for dims in (2, 5, 6)}
    ),
    "CityDreamer": Upstream(extensions=("extrude_tensor_ext",)),
    "GraspNet": Upstream(packages=("knn_pytorch",)),
    "GRNet": Upstream(extensions=("chamfer",), common_words=("chamfer",)),
    "KITTI": Upstream(extensions=("rotate_iou",), common_words=("rotate_iou",)),
    "KNN_CUDA": Upstream(packages=("knn_cuda",)),
    "mmcv": Upstream(members={"mmcv._ext": "mmcv_ext"}),
    "mmdetection3d": Upstream(
        extensions=(
            "assign_score_withk_ext",
            "ball_query_ext",
            "furthest_point_sample_ext",
            "gather_points_ext",
            "group_points_ext",
            "interpolate_ext",
            "iou3d_cuda",
            "knn_ext",
            "roiaware_pool3d_ext",
            "sparse_conv_ext",
            "voxel_layer",
        ),
        common_words=("voxel_layer",),
    ),
    "OpenPCDet": Upstream(
        extensions=(
            "bev_pool_ext",
            "ingroup_inds_cuda",
            "iou3d_nms_cuda",
            "pointnet2_batch_cuda",
            "pointnet2_cuda",
            "pointnet2_stack_cuda",
            "roiaware_pool3d_cuda",
            "roipoint_pool3d_cuda",
        )
    ),
    "pointgroup_ops": Upstream(packages=("pointgroup_ops",), extensions=("pointgroup_ops_cuda",)),
    "pointnet2_ops": Upstream(
        packages=("pointnet2_ops",),
        members={"pointnet2_ops._ext": "pointnet2_ops._ext"},
        folded={"pointnet2_ops": "_version"},
    ),
    "pointops": Upstream(
        packages=("pointops",),
        extensions=("pointops_cuda", "pointops2_cuda"),
        members={"pointops._C": "pointops._C"},
        folded={
            "pointops": (
                "aggregation attention grouping interpolation query sampling subtraction utils"
            )
        },
    ),
    "simple-knn": Upstream(packages=("simple_knn",), members={"simple_knn._C": "simple_knn._C"}),
    "spconv": Upstream(
        packages=("spconv", "cumm"), folded={"spconv": "core", "spconv.pytorch": "identity"}
    ),
    "torch_cluster": Upstream(
        packages=("torch_cluster",),
        folded={"torch_cluster": "fps graclus grid knn nearest radius rw sampler"},
    ),
    "torch_scatter": Upstream(
        packages=("torch_scatter",),
        folded={
            "torch_scatter": "scatter segment_coo segment_csr",
            "torch_scatter.composite": "logsumexp softmax std",
        },
    ),
    "torchext": Upstream(extensions=("ext_cpu", "ext_cuda"), common_words=("ext_cpu", "ext_cuda")),
    "torchsparse": Upstream(
        packages=("torchsparse",),
        extensions=("torchsparse_backend", "torchsparse_cuda"),
        members={"torchsparse.backend": "torchsparse.backend"},
        folded={
            "torchsparse": "version",
            "torchsparse.nn.functional": (
                "activation count crop devoxelize downsample hash pooling query voxelize"
            ),
            "torchsparse.nn.modules": "activation crop norm pooling",
            "torchsparse.nn.utils": "apply kernel",
            "torchsparse.utils": "utils",
            "torchsparse.backbones": "blocks modules resnet unet",
            "torchsparse2": "version",
            "torchsparse2.backbones": "blocks modules resnet unet",
            "torchsparse2.nn.functional": (
                "activation count crop devoxelize hash pooling query voxelize"
            ),
            "torchsparse2.nn.modules": "activation bev crop norm pooling",
            "torchsparse2.nn.utils": "apply kernel",
            "torchsparse2.utils": "utils",
        },
        repairs={"torchsparse.utils": _restore_sequence},
        versions={"1.4": "torchsparse", "2.1": "torchsparse2"},
        older=(
            "point_tensor sparse_tensor utils.helpers utils.kernel_region utils.sparse_quantize "
            "utils.sparse_collate_fn utils.sparse_collate_tensors utils.KernelRegion "
            "nn.functional.devox nn.functional.convert_neighbor_map",
            "1.2 and before: put that version's Python package on the path, and its compiled "
            "module is served",
        ),
    ),
    "VoteNet": Upstream(
        members={"pointnet2._ext": "pointnet2_ops._ext"}, namespaces=("pointnet2",)
    ),
}
