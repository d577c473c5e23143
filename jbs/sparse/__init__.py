"""The data types, Layout and BlockSparse, with their block CSR indices and pattern algebra. They launch no kernel."""
