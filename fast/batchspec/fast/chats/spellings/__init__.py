"""From any way of writing a record to one form."""
