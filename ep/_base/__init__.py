"""What every other package uses: errors, the native libraries, devices and streams."""
