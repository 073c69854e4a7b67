"""The C++ kernels as PyTorch sees them: allocation, autograd and registered operators.

Arguments arrive checked. The operators' schemas are stored in exported programs, so they may only
gain trailing arguments with defaults.
"""

from fusenorm._kernels import products as products  # defined even before `patch` is loaded
