"""What decision logs and state stores share: their files, connections and formats."""
