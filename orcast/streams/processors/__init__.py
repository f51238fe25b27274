"""The stream processors, which connect the engines to partitions. They perform no I/O and import no backend."""
