version: v2
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC, COMMENT_MESSAGE, COMMENT_ENUM]
  except: [SERVICE_SUFFIX]
breaking:
  # Names count too: reasons travel by name, and JSON callers use those of fields.
  use: [PACKAGE]
  # The first release had no options.
  except:
    - FILE_SAME_CSHARP_NAMESPACE
    - FILE_SAME_GO_PACKAGE
    - FILE_SAME_JAVA_MULTIPLE_FILES
    - FILE_SAME_JAVA_OUTER_CLASSNAME
    - FILE_SAME_JAVA_PACKAGE
  # Two fields of ParticipantStatus had names that clash in Java.
  ignore_only:
    FIELD_SAME_JSON_NAME: [txcoord/v1/operator.proto]
    FIELD_SAME_NAME: [txcoord/v1/operator.proto]
