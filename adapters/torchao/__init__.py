"""torchao. `backend` serves `prepare` on the current release; the tensor modules serve the patches on any since 0.6."""

import torchao  # noqa: F401  # first, so that its import hooks never meet a half-imported module of ours
