rule image:
    input:
        results,
