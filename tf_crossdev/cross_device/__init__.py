"""The `CrossDeviceOps` subclasses."""
