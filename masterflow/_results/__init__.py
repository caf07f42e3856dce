"""From a question in the user's terms to a request, and from a law to a Dataset."""
