"""Will the loader load the shim into this program?"""
