AUTH_LOCATION = "/validate"
