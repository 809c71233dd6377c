"""What nodes say to each other: identities, addresses, signed records and invitations. It sends nothing itself."""
