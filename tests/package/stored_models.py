"""The whole models that each release pickles, with inputs and outputs. Every layer is in one."""

import torch
from torch.nn import Sequential

from torch_pcops import models, nn, sparse
from torch_pcops.compat import extrude_tensor_ext, knn_cuda, torchsparse, torchsparse2
from torch_pcops.compat.pointnet2_ops import pointnet2_modules
from torch_pcops.compat.spconv import pytorch as spconv
from torch_pcops.compat.torchsparse import nn as spnn
from torch_pcops.compat.torchsparse2 import nn as spnn2


def run(model, inputs):
    """The model's outputs, as a list of floating tensors."""
    outputs = model(*inputs)
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    tensors = [getattr(x, "feats", getattr(x, "features", x)) for x in outputs if x is not None]
    return [x.float().requires_grad_() for x in tensors]


def shrink(model):
    """Makes each large weight a view of a few of its values, which is all that a pickle holds."""
    for weight in model.parameters():
        if weight.numel() > 1000:
            strides = [1, 3, 7][: weight.dim()]
            size = 1 + sum((n - 1) * step for n, step in zip(weight.shape, strides, strict=True))
            weight.data = weight.data.flatten()[:size].clone().as_strided(weight.shape, strides)
    return model


def native_models(points, features):
    def voxels():
        clouds = zip(points, features, strict=True)
        return (sparse.collate([sparse.voxelize(p, f.T, 0.04)[0] for p, f in clouds]),)

    def layers():
        return Sequential(
            nn.SparseConv3d(2, 4, bias=True),
            nn.SparseBatchNorm(4),
            nn.SparseReLU(),
            nn.SparseResidual(Sequential(nn.SparseConv3d(4, 4, dilation=2), nn.SparseBatchNorm(4))),
            nn.SparseMaxPool3d(2),
            nn.SparseConv3d(4, 4, kernel_size=1),
            nn.SparseLeakyReLU(0.2),
            nn.SparseAvgPool3d(3, 2),
            nn.SparseConv3d(4, 3, kernel_size=2, stride=2, transposed=True, generative=True),
            nn.SparsePointwise(torch.nn.Linear(3, 2)),
        )

    bounded = Sequential(
        nn.SparseConv3d(2, 4, generative=True, groups=2),
        nn.SparseGroupNorm(2, 4),
        nn.SparseConv2d(4, 4, stride=2),
        nn.SparseInstanceNorm(4, affine=True),
        nn.SparseMaxPool2d(2),
        nn.SparseAvgPool2d(3, 1),
        nn.SparseLayerNorm(4),
    )
    boxed = sparse.voxelize(points[0], features[0].T, 0.1, bounds=(0, 0, 0, 1, 1, 1))[0]
    trained = layers()
    trained(*voxels())
    return {
        "layers": (Sequential(layers(), nn.SparseGlobalAvgPool()), voxels()),
        "fused": (nn.fuse_for_inference(Sequential(trained, nn.SparseGlobalMaxPool())), voxels()),
        "bounded and pruned": (bounded, (boxed[boxed.feats[:, 0] > -1],)),
        "graphed": (nn.graphed(layers(), voxels()), voxels()),
        "unet": (models.SparseResUNet42(2, 3, width_multiplier=0.125), voxels()),
        "classifier": (models.PointNet2Classifier(2, 3), (points, features)),
        "segmenter": (models.PointNet2Segmenter(2, 3), (points, features)),
    }


def drop_in_models(points, features):
    def voxels():
        coords = torch.randint(8, (80, 4)).remainder(torch.tensor([8, 8, 8, 2])).unique(dim=0)
        return (torchsparse.SparseTensor(torch.randn(len(coords), 2), coords.int()),)

    unet = Sequential(
        spnn.Conv3d(2, 4, 3, bias=True),
        spnn.BatchNorm(4),
        spnn.ReLU(),
        spnn.Conv3d(4, 4, 2, stride=2),
        spnn.GroupNorm(2, 4),
        spnn.Conv3d(4, 4, 3, stride=2),
        spnn.LeakyReLU(),
        spnn.Conv3d(4, 4, 3, stride=2, transposed=True),
        spnn.Conv3d(4, 3, 1),
    )
    flat = Sequential(spnn.SparseCrop(coords_max=(7, 8, 7)), spnn.ToBEVConvolution(2, 3, 8))
    abstraction = pointnet2_modules.PointnetSAModuleMSG(8, [0.3, 0.5], [4, 6], [[2, 4], [2, 3]])
    coarse = points[:, :9].clone(), features[:, :, :9].clone()
    maps = torch.randint(1, 5, (2, 1, 1, 4, 4), dtype=torch.int32).unbind()
    return {
        "torchsparse": (unet, voxels()),
        "torchsparse bev": (Sequential(flat, spnn.GlobalMaxPool()), voxels()),
        "torchsparse image": (spnn.ToDenseBEVConvolution(2, 3, 8), voxels()),
        "pointnet2 scales": (abstraction, (points, features)),
        "pointnet2 all": (pointnet2_modules.PointnetSAModule([2, 4]), (points, features)),
        "pointnet2 up": (
            pointnet2_modules.PointnetFPModule([4, 3]),
            (points, coarse[0], features, coarse[1]),
        ),
        "knn_cuda": (knn_cuda.KNN(3, transpose_mode=True), (points, coarse[0])),
        "extruder": (extrude_tensor_ext.TensorExtruder(6), maps),
    }


def batch_first_models():
    def voxels():
        coords = torch.randint(8, (80, 4)).remainder(torch.tensor([2, 8, 8, 8])).unique(dim=0)
        return torch.randn(len(coords), 2), coords.int()

    with_keys = spconv.SparseSequential(
        spconv.SubMConv3d(2, 4, 3, bias=False, indice_key="near"),
        torch.nn.BatchNorm1d(4),
        torch.nn.ReLU(),
        spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="down", record_voxel_count=True),
        spconv.SparseBatchNorm(4),
        spconv.SparseInverseConv3d(4, 4, 3, "down"),
        spconv.SparseMaxPool3d(2, 2),
        spconv.SparseConvTranspose3d(4, 4, 2, 2),
        spconv.SparseAvgPool3d(2, 2),
        spconv.SubMConv3d(4, 3, 1),
    )
    second = Sequential(
        spnn2.Conv3d(2, 4, 3, bias=True),
        spnn2.BatchNorm(4),
        spnn2.ReLU(),
        spnn2.Conv3d(4, 4, 2, stride=2),
        spnn2.Conv3d(4, 3, 2, stride=2, transposed=True),
    )
    with torch.no_grad():
        keyed = spconv.SubMConv3d(2, 2, 3, indice_key="near")(
            spconv.SparseConvTensor(*voxels(), [8, 8, 8], 2)
        )
    return {
        "spconv": (with_keys, (keyed,)),
        "torchsparse 2": (second, (torchsparse2.SparseTensor(*voxels()),)),
    }


def record():
    """Each name's (model, inputs, outputs). Sparse inputs carry the maps that the model built."""
    torch.manual_seed(0)
    points, features = torch.rand(2, 60, 3), torch.randn(2, 2, 60)
    recorded = {}
    everything = native_models(points, features) | drop_in_models(points, features)
    everything |= batch_first_models()
    for name, (model, inputs) in everything.items():
        with torch.no_grad():
            shrink(model)(*inputs)  # moves the running statistics
            outputs = [x.detach() for x in run(model.eval(), inputs)]
        recorded[name] = model, inputs, outputs
    return recorded
