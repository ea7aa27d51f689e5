"""What an operator can see and do. Reports are made on demand, and cost transactions nothing."""
