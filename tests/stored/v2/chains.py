"""fused.pickle names this module and its function."""

import cuperm


@cuperm.fuse
def transposed(x):
    return x.T
