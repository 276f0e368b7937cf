"""Every use of torch's private names. tests/_torch fails when a torch release moves one."""
