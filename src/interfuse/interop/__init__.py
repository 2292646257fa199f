"""Other libraries' calls, so that code written for them switches by changing an import."""
