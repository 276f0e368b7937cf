"""The ways into a layer. The module object always stays."""
