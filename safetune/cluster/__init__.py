"""The machine and its ranks: devices, launching, joining, copies to the host and the watchdog."""
