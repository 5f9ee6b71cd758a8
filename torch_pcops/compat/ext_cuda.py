"""Connecting the Dots' compiled `ext_cuda`. It imports without a GPU."""

from torch_pcops.compat import ext_cpu

nn_cuda = ext_cpu.nn_cpu
crosscheck_cuda = ext_cpu.crosscheck_cpu
proj_nn_cuda = ext_cpu.proj_nn_cpu
xcorrvol_cuda = ext_cpu.xcorrvol_cpu
photometric_loss_forward = ext_cpu.photometric_loss_forward
photometric_loss_backward = ext_cpu.photometric_loss_backward
