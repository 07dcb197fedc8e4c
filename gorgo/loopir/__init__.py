"""Graph to tape, and tape to fused loop nests in planned memory."""
