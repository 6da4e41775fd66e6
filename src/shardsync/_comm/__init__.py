"""How rows move between ranks: transports, the algorithms over them, and streams."""
