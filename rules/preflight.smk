rule preflight:
    input:
        results,
