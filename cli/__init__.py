"""The command line: flags to params to objects, and printing. Installs as `pipeline_cli`."""
