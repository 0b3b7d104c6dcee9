"""What each worker is asked and answers, as types that need only the standard library."""
