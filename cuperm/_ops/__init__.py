"""What can be asked for, whatever the array library and the device."""
