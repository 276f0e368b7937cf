"""Our own features inside other libraries. Like patches, they are switched on and off through the ledger."""
