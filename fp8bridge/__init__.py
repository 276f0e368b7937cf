from fp8bridge.errors import Error
