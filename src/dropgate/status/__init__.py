"""What is running or waiting, its logs, and cancelling or rejecting it."""
