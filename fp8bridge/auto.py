"""`import fp8bridge.auto` calls `fp8bridge.patch()`."""

from fp8bridge.patches import patch

patch()
